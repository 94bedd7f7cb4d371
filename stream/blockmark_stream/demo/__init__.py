"""The demo: real generations, streamed through the service."""
