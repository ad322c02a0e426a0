# kubectl --namespace asyncluster scale deployment asyncluster-worker --replicas 10
apiVersion: apps/v1
kind: Deployment
metadata:
  name: asyncluster-worker
spec:
  # No `replicas`, so that applying this again does not undo the scaling. It starts at one.
  strategy:
    rollingUpdate: {maxUnavailable: 0}  # actors have a new pod to move to before theirs goes
  selector:
    matchLabels:
      app.kubernetes.io/name: asyncluster
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: asyncluster
        app.kubernetes.io/component: worker
    spec:
      terminationGracePeriodSeconds: 60  # more than --drain-seconds
      shareProcessNamespace: true  # gives the pod a process 1 that reaps the orphans of actors
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: asyncluster
          command: [asyncluster, worker]
          args:
            - --cpu-num=$(CPU_LIMIT)
            - --host=$(POD_IP)  # where it listens, and so where callers are sent
            - --port=8012
            - --log-server-port=8013
            - --drain-seconds=50
          env:
            - {name: ASYNCLUSTER_ADDRESS, value: "asyncluster-master:8010"}
            - name: ASYNCLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: asyncluster-token, key: token}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: CPU_LIMIT
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
          ports:
            - {name: calls, containerPort: 8012}
            - {name: logs, containerPort: 8013}
          # The port opens once a master has answered, which the worker waits 300 s for.
          startupProbe:
            tcpSocket: {port: calls}
            periodSeconds: 2
            failureThreshold: 180
          # No liveness probe: a worker that cannot stay joined exits, and a restart would cost its actors.
          readinessProbe:
            tcpSocket: {port: calls}
          resources:
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}  # the default 64 MiB is too little for a DataLoader
