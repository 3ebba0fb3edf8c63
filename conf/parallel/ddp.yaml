# Every rank holds the whole model. The choice while the model and its optimizer fit on one device.
kind: ddp
