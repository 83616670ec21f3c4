"""The routes of SageMaker and Vertex AI, which take TGI's bodies and OpenAI's."""
