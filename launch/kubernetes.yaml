# Set the image, the paths and the secret, then: kubectl apply -f launch/kubernetes.yaml
# The headless service gives pod 0 the name distkge-0.distkge, where the others meet it.
apiVersion: v1
kind: Service
metadata:
  name: distkge
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: distkge
---
apiVersion: batch/v1
kind: Job
metadata:
  name: distkge
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: FailJob # status 2 is a mistake in the options or the input
        onExitCodes: {containerName: distkge, operator: In, values: [2]}
  template:
    spec:
      subdomain: distkge
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: distkge
          image: distkge
          args: ["s3://bucket/dataset", "--out", "s3://bucket/run", "--scratch", "/scratch"]
          env:
            - {name: HEAD, value: distkge-0.distkge}
            - {name: NODES, value: "2"} # as many as completions
          envFrom:
            - secretRef: {name: s3-credentials}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: scratch, emptyDir: {}}
