"""An HTTP server with the APIs of OpenAI and Anthropic, for a model that may take an hour."""
