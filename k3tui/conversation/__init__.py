"""Jobs, sampling, chat formats and saved sessions. Nothing here knows of Textual."""
