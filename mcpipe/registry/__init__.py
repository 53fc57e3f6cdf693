"""From users' functions to tools, resources and prompts."""
