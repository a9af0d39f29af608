"""Turn a user's files, or a dataset on the Hugging Face Hub, into tokens.

`sources.find_data` chooses the files, `readers.Reader` yields their documents, `splits` cleans
and divides them, and `corpus.prepare` tokenizes them into the cache.
"""
