"""`amr-trt doctor`. It must run on a broken install, so compiled libraries load in children."""
