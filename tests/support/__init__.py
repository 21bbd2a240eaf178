"""What the tests share: calls as data, float64 oracles, and the cases of every op."""
