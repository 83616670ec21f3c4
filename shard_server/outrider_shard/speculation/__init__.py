"""Speculative decoding: proposing draft tokens, and verifying them in one pass.

`speculator` runs a pass: a `drafter` proposes, the `verifier` runs the target model on the drafts,
and `acceptance` keeps those that are right. The drafters are `ngrams`, `draft_model` and
`head_drafter`.
"""
