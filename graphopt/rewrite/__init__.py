"""What passes build with: the node builder, packing, the rule language and its matcher."""
