"""COCO's class names, in the two numberings that detectors use."""

_BY_CATEGORY_ID = """N/A,person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,\
fire hydrant,N/A,stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,\
zebra,giraffe,N/A,backpack,umbrella,N/A,N/A,handbag,tie,suitcase,frisbee,skis,snowboard,\
sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,N/A,\
wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,\
donut,cake,chair,couch,potted plant,bed,N/A,dining table,N/A,N/A,toilet,N/A,tv,laptop,\
mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,N/A,book,clock,vase,\
scissors,teddy bear,hair drier,toothbrush"""

COCO91 = tuple(_BY_CATEGORY_ID.split(","))
COCO80 = tuple(name for name in COCO91 if name != "N/A")
LABEL_SETS = {"coco80": COCO80, "coco91": COCO91}
