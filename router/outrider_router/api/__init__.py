"""The HTTP API. Each dialect has a folder, and this one holds what they share.

A dialect translates its bodies to a `GenerateRequest`, and formats the `RequestOutput`; those
for embeddings, scores and classes build on `pooling/`. To add one, give it a `routes.py` like
`tgi/routes.py`, and list that in `DIALECTS` in `app.py`. Errors of its own form go in an
`errors.py`, which `ERROR_FORMATS` lists.
"""
