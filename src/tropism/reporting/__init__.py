"""One self-contained page of the evidence on a policy."""
