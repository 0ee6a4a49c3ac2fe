"""What any route needs: bodies, uploads, API keys, error replies and the request log."""
