"""One model family: embedding → encoder → attention → modeling layers → head.

Shapes in comments: B questions, N passage positions, M question positions, h hidden units.
"""
