"""May one run of some Python stand for many? `call.watched` answers that for all the packages above."""
