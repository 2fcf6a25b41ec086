"""Harmony, the chat format of gpt-oss, as OpenAI's `openai-harmony` library writes it."""
