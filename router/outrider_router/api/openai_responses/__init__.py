"""OpenAI's Responses API: /v1/responses, and the routes for stored responses."""
