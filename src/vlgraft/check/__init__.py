"""`vlgraft check`: what training would see of a source."""
