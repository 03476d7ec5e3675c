"""Tasks: the kinds of model, such as a classifier, and the metrics that judge each. These are not Airflow's tasks.

A task turns outputs and labels into evidence for each sample, and a metric is a function of weighted evidence.
The rest of Quantgate knows only named metrics with intervals.
"""
