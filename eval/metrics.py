"""What the validation metrics mean."""

MIN_AREA = 0.01  # objects are scored from this share of their image

MEANINGS = {
    "box_iou": "mean box IoU of objects covering 1% or more (all, with tiles), matched one to one; a miss is 0",
    "mask_iou": "the same for masks",
    "box_precision": "share of found instances that match an object at box IoU 0.5",
    "absent_rejected": "share of absent names that give no instance",
    "named": "share of objects covering 1% or more whose description is exactly their name",
    "mentioned": "share of the same whose description has their name in it",
    "language_loss": "cross-entropy for each answer token, on the stage's tasks",
}
