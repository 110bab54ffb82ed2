"""The incident recorder's parameters, apart from it, so that it is loaded only when on."""

from amr_trt.core.options import Option

INCIDENT_OPTIONS = {
    "incident_folder": Option(str, "", "Where incidents are saved; empty to record none."),
    "incident_s": Option(float, 20.0, "The seconds that an incident holds.", between=(1, 3600)),
    "incident_mib": Option(int, 256, "Frames are thinned out to fit in this.", between=(1, 2**16)),
    "incident_folder_mib": Option(
        int, 2048, "Past this, the oldest incidents are deleted.", between=(1, 2**24)
    ),
}
