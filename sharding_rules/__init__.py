"""One DTensor rule for each op, and the layouts and moves that the rules are written in."""
