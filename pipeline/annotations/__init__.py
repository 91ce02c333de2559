"""The exports of annotation tools. Each reader only turns its format into shapes."""
