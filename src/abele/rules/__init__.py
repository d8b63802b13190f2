"""Tables of rules that capture applies, each recording some ATen operators as others."""
