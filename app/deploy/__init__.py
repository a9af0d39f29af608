"""Deploy the web app to a Hugging Face Space."""
