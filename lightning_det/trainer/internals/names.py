"""Private names of Lightning that other parts have to recognise, and pass over."""

MODULE_BOOKKEEPING = ("_current_fx_name", "_metric_attributes")
# All of training runs below this method of the Trainer.
OUTERMOST_CALL = "_run_stage"
