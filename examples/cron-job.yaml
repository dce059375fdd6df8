# A Job on a schedule. "30 2 * * mon-fri" would be half past two on working days, in the given zone.
# Prints: tick
# Runs until Ctrl-C.
apiVersion: batch/v1
kind: CronJob
metadata: {name: clock}
spec:
  schedule: "@every 2s"
  timeZone: Europe/Berlin
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: OnFailure
          containers: [{name: app, image: host, command: [echo, tick]}]
