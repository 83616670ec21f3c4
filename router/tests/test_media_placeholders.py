"""Items of several modalities keep their places through a chat template."""

from outrider_router.inputs.chat.content import ContentFormat, Placeholders
from outrider_router.inputs.media.markers import mark_url

MEDIA = {kind: Placeholders(f"<{kind}>", f"[<{kind}>]") for kind in ("image", "video", "audio")}


def images_then_videos_then_text(messages):
    """As LLaVA-OneVision's template does. It knows no audio."""
    parts = messages[0]["content"]
    if isinstance(parts, str):
        return parts
    media = [f"<{kind}>" for kind in ("image", "video") for one in parts if one["type"] == kind]
    return "".join(media + [one.get("text", "") for one in parts])


def test_each_item_follows_its_placeholder_and_typed_ones_stay_text():
    video, audio = mark_url("v", modality="video"), mark_url("a", modality="audio")
    first, second = mark_url("1"), mark_url("2", low_detail=True)
    content = f"{video}<video>{first}{audio}<image>{second}"
    rendered = ContentFormat(images_then_videos_then_text, MEDIA, "").render(
        [{"role": "user", "content": content}], images_then_videos_then_text
    )
    assert rendered == f"{first}{second}{video}<video>[{audio}]<image>"
