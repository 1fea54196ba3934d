"""The closed function value: making, checking and evaluating one."""
