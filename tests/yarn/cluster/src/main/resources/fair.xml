<configuration>
  <property name="yarn.resourcemanager.scheduler.class" value="org.apache.hadoop.yarn.server.resourcemanager.scheduler.fair.FairScheduler"/>
  <property name="yarn.scheduler.fair.user-as-default-queue" value="false"/>
  <property name="yarn.scheduler.increment-allocation-mb" value="256"/>
</configuration>
