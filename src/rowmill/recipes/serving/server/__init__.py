"""`rowmill serve`: an ASGI application around a model folder. It needs the extra `serve`."""
