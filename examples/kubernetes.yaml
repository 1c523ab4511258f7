# One vLLM server over two pods, from the image that the Dockerfile builds. vllm-0.vllm:8000 serves.
# That image sets NCCL_NET_PLUGIN, NCCL_NET and NCCL_RUSTNET_EXIT_AFTER_ERROR.
# Change the image, the model, and the RDMA resource, whose name is your device plugin's.
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  clusterIP: None
  publishNotReadyAddresses: true # The pods must find each other before they are ready.
  selector: { app: vllm }
  ports: [{ name: http, port: 8000 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vllm
spec:
  serviceName: vllm
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: vllm }
  template:
    metadata:
      labels: { app: vllm }
    spec:
      enableServiceLinks: false # Their VLLM_* variables could be mistaken for vLLM's settings.
      initContainers:
        # It has the server's devices and settings, so it sees what the server will.
        - name: doctor
          command: [rustnet, doctor]
          image: &image vllm-rustnet
          resources: &resources
            limits: { nvidia.com/gpu: 8, rdma/hca: 1 }
          securityContext: &security
            capabilities: { add: [IPC_LOCK] }
          env: &env
            - name: NODE_RANK
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
            - { name: MODEL, value: Qwen/Qwen3-32B }
            - { name: NCCL_SOCKET_IFNAME, value: eth0 }
            - { name: GLOO_SOCKET_IFNAME, value: eth0 }
            - { name: NCCL_RUSTNET_STATS_DIR, value: /run/rustnet }
      containers:
        - name: vllm
          command:
            - sh
            - -c
            - |
              [ "$NODE_RANK" = 0 ] || set -- --headless
              exec vllm serve "$MODEL" --tensor-parallel-size 8 --pipeline-parallel-size 2 \
                  --nnodes 2 --node-rank "$NODE_RANK" --master-addr vllm-0.vllm "$@"
          image: *image
          resources: *resources
          securityContext: *security
          env: *env
          # It passes while the model loads, and while the server is idle.
          livenessProbe:
            exec: { command: [rustnet, top, --check] }
            periodSeconds: 20
            timeoutSeconds: 10
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            - { name: stats, mountPath: /run/rustnet }
      volumes:
        - name: shm
          emptyDir: { medium: Memory }
        # Shared, so that one `rustnet top /run/rustnet` shows every pod of the node.
        - name: stats
          hostPath: { path: /run/rustnet, type: DirectoryOrCreate }
