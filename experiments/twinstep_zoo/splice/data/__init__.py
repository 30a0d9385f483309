"""From a genome and its annotation to labelled windows."""
