"""Figures from the paper, for OPT-1.3B on C4. Each tuple is for delta 1.5, 2, 3 and 6."""

# Detected at 200 tokens, by attack and shift range: its Tables 2, 11, 15, 19 and 21.
DETECTED = {
    ("synonym-same:0.1", 5): (0.585, 0.630, 0.760, 0.965),
    ("synonym-shorter:0.1", 0): (0.750, 0.875, 0.895, 0.905),
    ("synonym-shorter:0.1", 5): (0.910, 0.995, 1.000, 1.000),
    ("synonym-longer:0.1", 0): (0.150, 0.185, 0.325, 0.355),
    ("synonym-longer:0.1", 5): (0.360, 0.480, 0.710, 0.815),
    ("synonym-mixed:0.2", 0): (0.015, 0.015, 0.070, 0.115),
    ("synonym-mixed:0.2", 5): (0.115, 0.170, 0.210, 0.365),
    ("paraphrase", 0): (0.360, 0.330, 0.360, 0.550),
    ("paraphrase", 5): (0.480, 0.580, 0.680, 0.810),
}
# False alarms at 0, 1, 3 and 5 shifts, by code length and tokens: the means over delta of the 10% columns of
# Tables 5 and 7, and of Table 15.
FALSE_ALARMS = {
    (15, 200): (0.198, 0.515, 0.815, 0.940),
    (31, 200): (0.014, 0.021, 0.063, 0.101),
    (31, 500): (0.028, 0.065, 0.163, 0.264),
    (63, 200): (0.0, 0.0, 0.0, 0.001),
}
# Table 4: seconds a text at 5 shifts.
SECONDS = {
    (15, 200): 0.1262,
    (31, 200): 0.1682,
    (63, 200): 0.2017,
    (15, 500): 0.2741,
    (31, 500): 0.3788,
    (63, 500): 0.5342,
}
# Table 3: unmarked, the four deltas, and hard.
PERPLEXITY = (8.28, 12.41, 13.22, 16.37, 23.67, 28.61)
