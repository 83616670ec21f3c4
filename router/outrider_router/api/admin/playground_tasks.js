// The playground's tabs for models that do not generate text. It follows playground.html's script.

async function post(path, body, signal) {
  const isUpload = body instanceof FormData;
  const response = await fetch(path, {
    method: "POST",
    headers: { ...(isUpload ? {} : { "Content-Type": "application/json" }), ...authorization() },
    body: isUpload ? body : JSON.stringify({ ...body, truncate: $("truncate").checked }),
    signal,
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error?.message ?? answer.error ?? answer.message);
  return answer;
}

const lines = (text) => text.split("\n").filter((line) => line.trim());
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const clock = (seconds) => `${Math.floor(seconds / 60)}:${(Math.floor(seconds % 60 * 10) / 10).toFixed(1).padStart(4, "0")}`;
const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

// Each takes its form's fields, and gives a table's headings and rows, and notes to go below it.
const RUNNERS = {
  async embed(fields, signal) {
    const texts = lines(fields.get("texts"));
    const { data, usage } = await post("v1/embeddings", { input: texts }, signal);
    const first = data[0].embedding;
    return {
      headings: ["Text", "Cosine with the first", "Vector"],
      rows: data.map(({ embedding }, index) => [
        texts[index],
        cosine(first, embedding),
        `${embedding.slice(0, 3).map((value) => value.toFixed(3)).join(", ")}, …`,
      ]),
      notes: [counted(first.length, "dimension"), counted(usage.prompt_tokens, "token")],
    };
  },

  async score(fields, signal) {
    const body = { query: fields.get("query"), documents: lines(fields.get("documents")) };
    const { results, usage } = await post("v1/rerank", body, signal);
    return {
      headings: ["Document", "Score"],
      rows: results.map((result) => [result.document.text, result.relevance_score]),
      notes: [counted(usage.prompt_tokens, "token")],
    };
  },

  async classify(fields, signal) {
    const inputs = [fields.get("text"), fields.get("pair")].filter(Boolean);
    const predictions = await post("predict", { inputs }, signal);
    return { headings: ["Label", "Score"], rows: predictions.map(({ label, score }) => [label, score]), notes: [] };
  },

  async transcribe(fields, signal) {
    const translates = fields.has("translate");
    fields.delete("translate");
    if (!fields.get("language")) fields.delete("language");
    fields.set("response_format", "verbose_json");
    const path = translates ? "v1/audio/translations" : "v1/audio/transcriptions";
    const { segments, language, duration, incomplete = [] } = await post(path, fields, signal);
    return {
      headings: ["From", "To", "Text"],
      rows: segments.map(({ start, end, text }) => [clock(start), clock(end), text.trim()]),
      notes: [
        segments.length ? language : "no speech",
        `${clock(duration)} of audio`,
        ...incomplete.map(({ start, end }) => `words may be missing from ${clock(start)} to ${clock(end)}`),
      ],
    };
  },
};

function showTable(parent, headings, rows) {
  const table = add(parent, "table", "");
  const head = add(add(table, "thead", ""), "tr", "");
  for (const heading of headings) add(head, "th", "", heading);
  const body = add(table, "tbody", "");
  for (const row of rows) {
    const line = add(body, "tr", "");
    for (const value of row) {
      if (typeof value !== "number") add(line, "td", "text", value);
      else Object.assign(add(add(line, "td", "score", value.toFixed(4)), "meter", ""), { value, ariaHidden: "true" });
    }
  }
}

for (const [task, run] of Object.entries(RUNNERS)) {
  const form = $(task).querySelector("form");
  const result = $(task).querySelector(".result");
  let latest = null;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    latest?.abort();
    const { signal } = (latest = new AbortController());
    const sentAt = performance.now();
    result.replaceChildren();
    add(result, "div", "stats", "Working…");
    try {
      const { headings, rows, notes } = await run(new FormData(form), signal);
      result.replaceChildren();
      showTable(result, headings, rows);
      add(result, "div", "stats", [...notes, `${Math.round(performance.now() - sentAt)} ms`].join(" · "));
    } catch (error) {
      if (signal.aborted) return;
      result.replaceChildren();
      add(result, "div", "error", error.message);
    }
  });
}
