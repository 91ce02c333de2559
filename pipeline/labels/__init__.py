"""Labels of any kind, as class numbers on a scene's grid."""
