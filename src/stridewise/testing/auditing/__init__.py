"""Judging someone else's implementation of a dialect function.

`calls` draws valid calls as `schedule` asks, `cases` adds layouts and the right answers, `judge` compares,
`search` finds and shrinks a failure, and `causes` and `reproducer` explain it.
"""
