"""Model-based tests: random pipelines and read schedules, compared with a list-based model.

A pipeline is a Python expression. It is evaluated once with `ap` bound to the model and once with
`ap` bound to aiopipe, so a failure prints code that `PipelineBuilder` can build again.
"""
