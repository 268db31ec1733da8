"""Statistics of routed experts: the files that workers write, their totals, and the heat map."""
