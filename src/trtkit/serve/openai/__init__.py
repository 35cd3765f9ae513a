"""An HTTP server with the API of OpenAI."""
