"""TGI's dialect."""
