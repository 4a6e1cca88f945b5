# A JobSet on a Spot v6e-16 in GKE, which has 4 hosts with 4 chips each. Name your bucket, and an
# image that has tpuloop with its `torchtpu` and `gcs` extras, and config.yaml:
#
#   kubectl apply -f jobset.yaml
#
# It passes JobSet's schema, and has not run in a cloud.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: tpuloop
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    maxRestarts: 100  # any failure but the one below starts all hosts again
    rules:
      - {name: ownError, action: FailJobSet, onJobFailureReasons: [PodFailurePolicy]}
  replicatedJobs:
    - name: slice
      replicas: 1
      template:
        spec:
          parallelism: 4
          completions: 4
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: Count  # a preempted pod, whatever its status
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
              - action: FailJob  # a bug, a bad config, or Ctrl-C
                onExitCodes: {containerName: train, operator: In, values: [1, 2, 130]}
          template:
            spec:
              serviceAccountName: my-account  # one that may read and write the bucket
              restartPolicy: Never
              terminationGracePeriodSeconds: 300  # to save in. A preemption gives less
              nodeSelector:
                cloud.google.com/gke-spot: "true"
                cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
                cloud.google.com/gke-tpu-topology: 4x4
              volumes: [{name: shm, emptyDir: {medium: Memory}}]  # for data workers
              containers:
                - name: train
                  image: my-image
                  command: [python, -m, tpuloop.train, config.yaml]
                  args:
                    - run_dir=gs://my-bucket/run
                    - parallel.processes=auto
                    - train.compile=auto
                    - train.compile_cache=gs://my-bucket/compiled
                  volumeMounts: [{name: shm, mountPath: /dev/shm}]
                  resources: {limits: {google.com/tpu: 4}}
