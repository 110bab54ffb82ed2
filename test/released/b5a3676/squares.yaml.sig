{
  "format": 1,
  "sha256": {
    "manifest": "a6f74601a12ff272b57bbf79efe207bfc7acb05ff27f60b8465f33684780ed66"
  },
  "signature": "CGot6WbxQHIxkWVi+Sg7X4zJHE5MzJcjtdaQKW+r3YtFL1/jGN9wyyGcuNxmOC1WfhB0aWtpypvgIj0rkhe5AQ=="
}
