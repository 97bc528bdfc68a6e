<configuration>
  <property name="yarn.http.policy" value="HTTPS_ONLY"/>
  <property name="hadoop.http.filter.initializers" value="org.apache.hadoop.security.AuthenticationFilterInitializer"/>
  <property name="hadoop.http.authentication.type" value="kerberos"/>
  <property name="hadoop.http.authentication.kerberos.principal" value="HTTP/192.0.2.1@LEVEE.TEST"/>
  <property name="hadoop.http.authentication.kerberos.keytab" value="${user.dir}/http.keytab"/>
  <property name="hadoop.http.authentication.kerberos.name.rules" value="DEFAULT"/>
</configuration>
