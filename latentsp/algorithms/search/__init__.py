"""Methods that look for the best labelling on the host, and improve one common incumbent."""
