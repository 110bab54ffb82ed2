extern "C" __global__ void nearest(const float* clearances, float* result) {
  if (threadIdx.x) return;
  int best = 0;
  for (int sonar = 1; sonar < SONARS; ++sonar)
    if (clearances[sonar] < clearances[best]) best = sonar;
  result[0] = clearances[best];
  result[1] = best;
}
