"""Equalities and inequalities on functions of the parameters, by an augmented Lagrangian."""
