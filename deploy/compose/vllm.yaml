# vLLM's OpenAI endpoint on one GPU, with its prefixes in a daemon that outlives it. The daemon keeps
# them in host memory and on the disk, so it needs no GPU. docs/vllm.md explains the flags, and
# docs/tested.md says how far this file has been tested.
#
#   docker compose -f deploy/compose/vllm.yaml up --build
name: attnd-vllm

services:
  attnd:
    image: attnd:cpu
    build:
      context: ../..
      target: cpu
    command: [serve, --kv-memory=25%, --spill-dir=/var/lib/attnd/spill]
    volumes:
      - socket:/run/attnd
      - state:/var/lib/attnd
    ports:
      - 127.0.0.1:9477:9477 # /metrics
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]

  vllm:
    image: attnd:vllm
    build:
      context: ../..
      target: vllm
      args:
        FRAMEWORK: vllm==0.36.0
    command:
      - serve
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --attention-backend=ATTND
      - '--kv-transfer-config={"kv_connector": "AttndConnector", "kv_role": "kv_both"}'
    volumes:
      - socket:/run/attnd
      - models:/var/lib/attnd # its home
    ports:
      - 127.0.0.1:8000:8000 # it asks for no key, unless you add --api-key
    shm_size: 1gb # for vLLM's own processes
    depends_on: [attnd]
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU:-0}"]
              capabilities: [gpu, compute, utility]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]

volumes:
  socket:
  state:
  models:
