# An executor's pod. No image can be pulled, so it borrows Java, Spark and the libraries from its node.
apiVersion: v1
kind: Pod
spec:
  automountServiceAccountToken: false
  containers:
    - name: executor
      command:
        - /usr/bin/busybox
        - sh
        - -c
        - >-
          exec /opt/java/bin/java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xverify:none -Xmx480m -Djava.io.tmpdir=/scratch
          --add-opens=java.base/java.lang.invoke=ALL-UNNAMED --add-opens=java.base/java.nio=ALL-UNNAMED
          --add-opens=java.base/java.util=ALL-UNNAMED --add-opens=java.base/sun.nio.ch=ALL-UNNAMED
          -classpath '/opt/spark/jars/*' org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend
          --driver-url $SPARK_DRIVER_URL --executor-id $SPARK_EXECUTOR_ID --cores 1 --app-id $SPARK_APPLICATION_ID
          --hostname $SPARK_EXECUTOR_POD_IP --resourceProfileId 0 --podName $SPARK_EXECUTOR_POD_NAME
      volumeMounts:
        - {name: opt, mountPath: /opt/java, subPath: java}
        - {name: opt, mountPath: /opt/spark/jars, subPath: spark/jars}
        - {name: usr, mountPath: /usr/bin, subPath: bin}
        - {name: usr, mountPath: /lib, subPath: lib}
        - {name: usr, mountPath: /lib64, subPath: lib64}
        - {name: passwd, mountPath: /etc/passwd}
        - {name: scratch, mountPath: /scratch}
  volumes:
    - {name: opt, hostPath: {path: /opt}}
    - {name: usr, hostPath: {path: /usr}}
    - {name: passwd, hostPath: {path: /etc/passwd}}
    - {name: scratch, hostPath: {path: /scratch}}
