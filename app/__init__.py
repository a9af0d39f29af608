"""The `randombody` command, the Gradio app that it serves, and that app's deployment to a Space."""
