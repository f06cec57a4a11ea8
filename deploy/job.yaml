# A study as a Kubernetes Indexed Job: one pod for each trial. See docs/guides/clusters.md.
# Checked against the Kubernetes schema; no real cluster has run it.
apiVersion: batch/v1
kind: Job
metadata:
  name: trimnorm-sweep
spec:
  completionMode: Indexed
  completions: 18 # the number of trials, which `trimnorm sweep STUDY --dry-run` prints
  parallelism: 4
  backoffLimitPerIndex: 3 # a new pod goes on from its trial's last checkpoint
  podFailurePolicy:
    rules:
      # Eviction and preemption do not use up a trial's retries.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      # 2 is a mistake in the command or the study, which a retry would only repeat.
      - action: FailIndex
        onExitCodes:
          containerName: trial
          operator: In
          values: [2]
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # time to write a checkpoint after SIGTERM
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch # or every pod first walks the whole volume
      containers:
        - name: trial
          image: trimnorm:0.2.0 # built from deploy/Dockerfile; put your registry in front
          command: [trimnorm]
          args:
            - sweep
            - quickstart # a preset, or a study file on the volume
            - --out
            - /shared/runs/quickstart
            - --device
            - cuda # not auto, which would train on the CPU if torch could not see the GPU
            - --threads
            - "4"
            - --trial-index
            - $(JOB_COMPLETION_INDEX)
          env:
            - name: JOB_COMPLETION_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              memory: 16Gi
              nvidia.com/gpu: "1" # to train on CPUs, remove this line and pass --device cpu
          volumeMounts:
            - name: shared
              mountPath: /shared
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: trimnorm-shared # ReadWriteMany, with working file locks
        - name: shm # data workers pass batches through shared memory; the default is 64 MB
          emptyDir:
            medium: Memory
