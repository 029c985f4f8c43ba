# Both papers: 13 configurations, 3 seeds each.
include: [modeling-layers, attention]
