# Three numbered pieces of work, two at a time.
# Prints: piece 0
# Prints: piece 1
# Prints: piece 2
apiVersion: batch/v1
kind: Job
metadata: {name: pieces}
spec:
  completions: 3
  parallelism: 2
  completionMode: Indexed
  podFailurePolicy:
    rules: [{action: FailJob, onExitCodes: {operator: In, values: [42]}}]
  template:
    spec:
      restartPolicy: Never
      containers: [{name: app, image: host, command: [echo, "piece $(JOB_COMPLETION_INDEX)"]}]
